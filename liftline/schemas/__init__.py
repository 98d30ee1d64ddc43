"""What a trial, a feature and a click log are, and the files through which stages talk."""
