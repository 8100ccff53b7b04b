"""Window aggregations over earlier rows and labels."""
