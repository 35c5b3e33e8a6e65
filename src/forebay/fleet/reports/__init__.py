"""What `forebay fleet` shows. Each report is JSON first, and its table is made from that."""
