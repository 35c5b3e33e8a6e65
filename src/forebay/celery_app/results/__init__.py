"""What a caller gets back for the jobs that it sends."""
