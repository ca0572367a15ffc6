name: minimal
