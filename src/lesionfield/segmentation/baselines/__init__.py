"""The methods that the two papers compare with, and the thresholds that clinics use."""
