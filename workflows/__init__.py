"""Ready recipes: `tokengraft run NAME` finds NAME.yaml here."""
