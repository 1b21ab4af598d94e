"""What a run is started from: the code of the user's project, and files of flags."""
