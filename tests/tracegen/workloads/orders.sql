-- Loads, indexes, joins and updates two tables, and then loads more.
CREATE TABLE customer(id INTEGER PRIMARY KEY, name TEXT UNIQUE, region INT);
CREATE TABLE sale(id INTEGER PRIMARY KEY, customer INT, amount REAL, note TEXT);
CREATE VIEW numbers AS
  WITH RECURSIVE n(i, x) AS (SELECT 1, 7 UNION ALL SELECT i + 1, x * 48271 % 2147483647 FROM n)
  SELECT * FROM n;
INSERT INTO customer SELECT i, printf('name-%x', x), x % 17 FROM numbers LIMIT 1000;
INSERT INTO sale SELECT i, x % 1000, x % 9973 / 7.0, hex(x) FROM numbers LIMIT 4000;
CREATE INDEX sale_by_customer ON sale(customer, amount);
SELECT region, count(*), avg(amount) FROM sale JOIN customer ON customer.id = customer GROUP BY 1;
SELECT name, rank() OVER (ORDER BY sum(amount)) FROM sale JOIN customer ON customer.id = customer
  WHERE note LIKE '%33%' GROUP BY 1 LIMIT 5;
UPDATE sale SET amount = round(amount * 1.1, 2), note = lower(note) WHERE customer % 3 = 0;
DELETE FROM sale WHERE amount < (SELECT avg(amount) / 2 FROM sale);
SELECT length(json_group_array(json_object('id', id, 'note', note))) FROM sale;
INSERT INTO sale SELECT NULL, x % 1000, x % 997, hex(x) FROM numbers LIMIT 1000000;
