"""What every stage needs: settings, errors, safe files, run folders, ranks and the stored bundle format."""
