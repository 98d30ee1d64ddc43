"""One module for each Beam job."""
