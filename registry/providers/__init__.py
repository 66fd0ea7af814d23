"""One codec for each protocol. A codec turns a request into bytes and bytes into a reply, with no I/O."""
