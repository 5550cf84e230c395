"""Looking into compiled programs: `check_in_place`, and the reader of HLO that it uses."""
