"""Cases in the forms that people and other systems take."""
