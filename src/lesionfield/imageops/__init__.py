"""Array and mask operations that are independent of scans and lesions."""
