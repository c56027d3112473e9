"""Every speed figure in docs/performance.md. It reads /proc, so it needs Linux."""
