"""Per op: the public function, which checks its arguments and states the problem."""
