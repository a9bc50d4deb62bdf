"""What libraries have removed, and how to write it today."""
