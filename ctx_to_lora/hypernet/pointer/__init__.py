"""The pointer hypernetwork: neurons of the base's last MLP become pointers into the document."""
