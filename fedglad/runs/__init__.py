"""What a run leaves on disk: its folder, pictures and exports."""
