//! The names that someone who mistyped one may have meant.

use serde::{Deserialize, Serialize};

const MOST: usize = 3;

/// The nearest so far, nearest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Similar(Vec<(usize, String)>);

/// `None` unless they differ by a typo, or one's last part holds the other's.
fn distance(typed: &str, name: &str) -> Option<usize> {
    let (typed, name) =
        (typed.trim_matches('/').to_lowercase(), name.trim_matches('/').to_lowercase());
    let max_typos = if typed.len() < 6 { 1 } else { 2 };
    let difference = typed.len().abs_diff(name.len());
    if difference <= max_typos
        && let edits = strsim::osa_distance(&typed, &name)
        && edits <= max_typos
    {
        return Some(edits);
    }
    let [typed, name] = [&typed, &name].map(|path| path.rsplit('/').next().unwrap_or(path));
    let holds = |whole: &str, part: &str| part.len() >= 3 && whole.contains(part);
    let is_related = holds(name, typed)
        || holds(typed, name)
        || (typed.len() >= 3 && strsim::osa_distance(typed, name) <= 1);
    is_related.then(|| max_typos + 1 + typed.len().abs_diff(name.len()))
}

impl Similar {
    pub fn offer(&mut self, typed: &str, name: &str) {
        if let Some(distance) = distance(typed, name) {
            self.0.push((distance, name.into()));
            self.0.sort();
            self.0.dedup();
            self.0.truncate(MOST);
        }
    }

    /// Such as "did you mean a or b?".
    pub fn question(&self) -> Option<String> {
        // Once a typo explains it, names that are only related are noise.
        let nearest = self.0.first()?.0;
        let names = self.0.iter().filter(|it| nearest > 2 || it.0 <= 2).map(|it| &*it.1);
        Some(format!("did you mean {}?", names.collect::<Vec<_>>().join(" or ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn question(typed: &str, names: &[&str]) -> Option<String> {
        let mut similar = Similar::default();
        names.iter().for_each(|name| similar.offer(typed, name));
        similar.question()
    }

    #[test]
    fn typos_and_parts_are_offered_and_unrelated_names_are_not() {
        let tasks = ["redis-server", "nginx", "api", "sh", "Xorg"];
        for (typed, meant) in [("ngnix", "nginx"), ("redis", "redis-server"), ("xorg", "Xorg")] {
            assert_eq!(question(typed, &tasks), Some(format!("did you mean {meant}?")));
        }
        assert_eq!(question("postgres", &tasks), None);
        let units = ["/system.slice", "/system.slice/redis.service", "/system.slice/cron.service"];
        for typed in ["redis", "/system.slice/reids.service", "/user.slice/redis.service"] {
            assert_eq!(question(typed, &units).unwrap(), format!("did you mean {}?", units[1]));
        }
    }
}
