"""The measures, each about as short as its formula."""
