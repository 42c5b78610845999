//! An event's terms, such as `cyc=1`, while the defaults are being filled in.

use crate::sysfs::{Field, WORD_NAMES, Words};
use crate::{Error, Pmu};

pub(crate) struct Terms<'a> {
    pub pmu: &'a Pmu,
    pub words: Words,
    /// The bits that the user has decided.
    pub chosen: Words,
}

impl Terms<'_> {
    pub fn get(&self, term: &str) -> u64 {
        self.pmu.get(&self.words, term)
    }

    pub fn is_chosen(&self, term: &str) -> bool {
        self.pmu.get(&self.chosen, term) != 0
    }

    /// Sets a term, if the PMU has it and the user has not set it.
    pub fn default_to(&mut self, term: &str, value: u64) {
        if let Some(field) = self.pmu.fields.get(term).filter(|_| !self.is_chosen(term)) {
            field.set(&mut self.words, value);
        }
    }

    pub fn choose(&mut self, term: &str, value: u64) -> Result<(), Error> {
        let name = self.pmu.kind.name();
        let whole = WORD_NAMES.iter().position(|word| *word == term);
        let field = whole.map(|word| Field { word, mask: u64::MAX });
        let Some(field) = field.or(self.pmu.fields.get(term).copied()) else {
            let known = Vec::from_iter(self.pmu.fields.keys().map(String::as_str)).join(", ");
            return Err(Error::Term(format!("{name} has no term {term}; it has {known}")));
        };
        if value > field.max() {
            let max = field.max();
            return Err(Error::Term(format!("{term}={value}: on this kernel it is at most {max}")));
        }
        field.set(&mut self.words, value);
        self.chosen[field.word] |= field.mask;
        Ok(())
    }
}
