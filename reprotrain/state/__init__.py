"""All that training changes is one `State`, whose parts know how to save and load themselves."""
