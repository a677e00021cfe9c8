"""What each run did and what it cost."""
