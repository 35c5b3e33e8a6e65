-- find_handover: reads whether the gateways have a batch that a command has handed over and not collected.
-- uses: records

return is_shown(call.id, '*') and 1 or 0
