"""What an evaluation leaves behind: tables, figures and a page."""
