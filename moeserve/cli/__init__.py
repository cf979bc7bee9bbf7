"""The moeserve command."""
