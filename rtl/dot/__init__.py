"""The dot unit: a datapath for each kind of rule, and the unit that holds those a build needs."""
