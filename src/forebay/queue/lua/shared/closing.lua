-- Ends every script, whose text has become the function `script`.

local reply = script()
update_tallies()
close_books()
return reply
