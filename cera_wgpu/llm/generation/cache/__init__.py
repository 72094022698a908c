"""What sequences hold of the layers' caches, and what later ones can reuse. Nothing here touches a device."""
