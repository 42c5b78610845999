-- Learns which word follows which, and writes new text from that as it goes.
local followers, previous, count, written = {}, "", 0, 0
math.randomseed(1)

local function babble(word)
  return coroutine.wrap(function()
    while followers[word] do
      word = followers[word][math.random(#followers[word])]
      coroutine.yield(word)
    end
  end)
end

for line in io.lines(arg[1]) do
  for word in line:lower():gmatch("%a+") do
    followers[previous] = followers[previous] or {}
    table.insert(followers[previous], word)
    previous = word
  end
  count = count + 1
  if count % 20 == 0 then
    local words = {}
    for word in babble("the") do
      words[#words + 1] = ("%s:%d"):format(word, #word)
      if #words == 60 then break end
    end
    table.sort(words, function(a, b) return a:reverse() < b:reverse() end)
    written = written + #table.concat(words, " "):gsub("[aeiou]", string.upper)
  end
end
print(written)
