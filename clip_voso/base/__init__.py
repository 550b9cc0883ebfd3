"""What every layer uses: errors, safe files, the console, devices, settings and plug-ins."""
