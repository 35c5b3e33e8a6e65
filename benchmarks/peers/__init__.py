"""What Forebay is measured beside. These run in an environment of their own, and import no Forebay."""
