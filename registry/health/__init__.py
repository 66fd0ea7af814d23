"""What is known of each server: breakers, cooldowns, pools and health checks."""
