"""All that oofkit knows about older workspace formats. Only an older workspace imports it."""
