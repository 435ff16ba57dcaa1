"""The frozen records that every other part passes around. Nothing here touches the outside world."""
