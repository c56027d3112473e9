// VS Code's emulator. Each line of input is a request, and gets one line of output.
const { Terminal } = require(process.argv[2]);

const terminal = new Terminal({ allowProposedApi: true, scrollback: 20000 });
let replies = "";
let title = "";
terminal.onData((data) => (replies += data));
terminal.onTitleChange((text) => (title = text));

function lines() {
  const buffer = terminal.buffer.active;
  const all = Array.from({ length: buffer.length }, (_, y) => buffer.getLine(y));
  return all.map((line) => [line.translateToString(true), line.isWrapped]);
}

require("readline")
  .createInterface({ input: process.stdin })
  .on("line", (line) => {
    const request = JSON.parse(line);
    if (request.rows) terminal.resize(request.columns, request.rows);
    terminal.write(Buffer.from(request.output ?? "", "hex"), () => {
      console.log(JSON.stringify({ replies, title, lines: request.look ? lines() : [] }));
      replies = "";
    });
  });
