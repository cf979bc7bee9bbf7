"""Ray actors, the controller and the Ray Serve application."""
