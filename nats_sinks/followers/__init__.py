"""What reads the logs after they are durable, and passes something of them on."""
