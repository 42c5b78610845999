function total(until) {
  let sum = 0;
  while (Date.now() < until) for (let item = 0; item < 1e6; item++) sum ^= item;
  return sum;
}
function checkout(ms) {
  return total(Date.now() + ms) + 1;
}
console.log();
process.stdin.on('data', () => console.log(checkout(1000)));
