"""`moeserve bench service`: the data path and pooling, beside their floors."""
