"""Problems as people keep them: graph files, shape tables and other tools' command lines."""
