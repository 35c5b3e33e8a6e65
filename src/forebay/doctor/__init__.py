"""The checks of `forebay doctor`. Each finding says what to do about it."""
