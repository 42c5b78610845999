//! The dialect of a snapshot's `.ini` files: keys repeat, and hold colons and parentheses.

use super::Error;

pub struct Ini {
    file: String,
    pub sections: Vec<Section>,
}

pub struct Section {
    file: String,
    pub name: String,
    pub entries: Vec<(String, String)>,
}

impl Ini {
    pub fn parse(file: &str, text: &str) -> Result<Self, Error> {
        let mut sections: Vec<Section> = Vec::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let line = line.split([';', '#']).next().unwrap_or_default().trim();
            if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
                let (file, name) = (file.to_owned(), name.trim().to_owned());
                sections.push(Section { file, name, entries: Vec::new() });
            } else if let Some(((key, value), section)) =
                line.split_once('=').zip(sections.last_mut())
            {
                let value = value.trim().trim_matches(['"', '\'']);
                section.entries.push((key.trim().to_owned(), value.to_owned()));
            } else if !line.is_empty() {
                return Err(Error::Syntax { file: file.to_owned(), line: number });
            }
        }
        Ok(Self { file: file.to_owned(), sections })
    }

    pub fn find(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| section.name.eq_ignore_ascii_case(name))
    }

    pub fn section(&self, name: &str) -> Result<&Section, Error> {
        let missing = || Error::Missing { file: self.file.clone(), what: format!("[{name}]") };
        self.find(name).ok_or_else(missing)
    }

    /// Those of a section that may be absent.
    pub fn entries(&self, section: &str) -> &[(String, String)] {
        self.find(section).map_or(&[], |section| &section.entries)
    }
}

impl Section {
    /// A register's key may go on with its number and size, in parentheses.
    pub fn get(&self, key: &str) -> Option<&str> {
        let is_key = |name: &str| {
            name.split('(').next().is_some_and(|name| name.trim().eq_ignore_ascii_case(key))
        };
        self.entries.iter().find(|(name, _)| is_key(name)).map(|(_, value)| value.as_str())
    }

    pub fn text(&self, key: &str) -> Result<&str, Error> {
        self.get(key).ok_or_else(|| self.missing(key))
    }

    pub fn number(&self, key: &str) -> Result<u64, Error> {
        self.optional_number(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn optional_number(&self, key: &str) -> Result<Option<u64>, Error> {
        let Some(text) = self.get(key) else { return Ok(None) };
        let number = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
            Some(digits) => u64::from_str_radix(digits, 16),
            None => text.parse(),
        };
        number.map(Some).map_err(|_| self.invalid(key))
    }

    pub fn invalid(&self, key: &str) -> Error {
        let value = self.get(key).unwrap_or_default().to_owned();
        Error::Invalid { file: self.file.clone(), key: key.to_owned(), value }
    }

    fn missing(&self, key: &str) -> Error {
        Error::Missing { file: self.file.clone(), what: format!("{key} in [{}]", self.name) }
    }
}
