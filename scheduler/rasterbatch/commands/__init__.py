"""What each public function does, as a coroutine."""
