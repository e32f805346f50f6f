"""The running of any plan, on threads and processes. It knows no command."""
