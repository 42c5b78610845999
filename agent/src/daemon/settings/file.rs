//! The configuration file. Its keys go through the flags' own parsers, so each setting is defined
//! once, and a flag replaces the key of the same name.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::error::ContextKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use runlag_text::escape;
use toml::{Spanned, Value};

use super::Settings;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The settings' flags as they were given, and the file beneath them.
pub struct Layered(ArgMatches);

impl Layered {
    pub fn resolve(&self) -> Result<Settings> {
        let mut flags = match self.0.get_one::<PathBuf>("config") {
            Some(path) => read(path)
                .with_context(|| escape(path.as_os_str().as_encoded_bytes()).into_owned())?,
            None => BTreeMap::new(),
        };
        for arg in parser().get_arguments() {
            let (id, name) = (arg.get_id().as_str(), arg.get_long().unwrap_or_default());
            if self.0.value_source(id) == Some(ValueSource::CommandLine) {
                let values = self.0.get_raw(id).into_iter().flatten();
                flags.insert(name.into(), values.map(|value| flag(name, value)).collect());
            }
        }
        let matches = parser().try_get_matches_from(flags.into_values().flatten())?;
        Ok(Settings::from_arg_matches(&matches)?)
    }
}

fn parser() -> Command {
    Settings::augment_args(Command::new("agent")).no_binary_name(true).disable_help_flag(true)
}

fn flag(name: &str, value: impl AsRef<std::ffi::OsStr>) -> OsString {
    let mut flag = OsString::from(format!("--{name}="));
    flag.push(value);
    flag
}

/// The flags that each key of the file stands for.
fn read(path: &Path) -> Result<BTreeMap<String, Vec<OsString>>> {
    let mut text = String::new();
    let file = File::open(path).context("cannot open the configuration file")?;
    file.take(MAX_FILE_BYTES).read_to_string(&mut text).context("cannot read it as UTF-8 text")?;
    ensure!((text.len() as u64) < MAX_FILE_BYTES, "a configuration file must be under 1 MiB");
    parse(&text)
}

fn parse(text: &str) -> Result<BTreeMap<String, Vec<OsString>>> {
    let line = |offset: usize| 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
    let keys: BTreeMap<Spanned<String>, Value> = toml::from_str(text).map_err(|error| {
        let line = line(error.span().map_or(0, |span| span.start));
        anyhow!("line {line}: not valid TOML: {}", escape(error.message().as_bytes()))
    })?;
    let mut flags = BTreeMap::new();
    for (key, value) in keys {
        let name = key.get_ref().replace('_', "-");
        let slot = format!("line {}: {}", line(key.span().start), escape(key.get_ref().as_bytes()));
        let parsed = flags_for(&name, value).context(slot.clone())?;
        ensure!(flags.insert(name, parsed).is_none(), "{slot}: this is set twice");
    }
    Ok(flags)
}

fn flags_for(name: &str, value: Value) -> Result<Vec<OsString>> {
    let parser = parser();
    let Some(arg) = parser.get_arguments().find(|arg| arg.get_long() == Some(name)) else {
        let error = parser.clone().try_get_matches_from([flag(name, "")]).err();
        match error.as_ref().and_then(|error| error.get(ContextKind::SuggestedArg)) {
            Some(similar) => bail!("no such setting; did you mean {}?", &similar.to_string()[2..]),
            None => bail!("no such setting; `runlag agent --help` lists them"),
        }
    };
    let mut values = match value {
        Value::Array(items) => items.into_iter().map(scalar).collect::<Result<_>>()?,
        value => vec![scalar(value)?],
    };
    if !matches!(arg.get_action(), ArgAction::Append) {
        values = vec![values.join(",")];
    }
    let flags: Vec<_> = values.iter().map(|value| flag(name, value)).collect();
    if let Err(error) = parser.clone().try_get_matches_from(&flags) {
        let choices = error.get(ContextKind::ValidValue).map(ToString::to_string);
        let choices =
            choices.filter(|list| !list.is_empty()).map(|list| format!("expected one of {list}"));
        let reason = error.source().map(ToString::to_string).or(choices);
        bail!("{:?} is not valid: {}", values.join(","), reason.unwrap_or("it is empty".into()));
    }
    Ok(flags)
}

fn scalar(value: Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Boolean(is_on) => Ok(is_on.to_string()),
        other => bail!("expected text in quotes or a whole number, not a {}", other.type_str()),
    }
}

impl Args for Layered {
    fn augment_args(command: Command) -> Command {
        let config = Arg::new("config")
            .long("config")
            .value_name("FILE")
            .value_parser(value_parser!(PathBuf))
            .help("A TOML file with any of the settings below as keys; flags take precedence");
        Settings::augment_args(command.arg(config))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Layered {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0 = matches.clone();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(file: &str, flags: &[&str]) -> Result<Settings> {
        let path = tempfile::NamedTempFile::new()?;
        std::fs::write(&path, file)?;
        let command = Layered::augment_args(Command::new("agent").no_binary_name(true));
        let config = ["--config", path.path().to_str().unwrap()];
        Layered(command.try_get_matches_from(config.iter().chain(flags))?).resolve()
    }

    #[test]
    fn flags_replace_keys_and_keys_replace_defaults() {
        let file = "max_series = 900\ncgroup-buckets = []\ncgroup-include = ['/a,b', '/c']\n\
                    cgroup-exclude = ['/x']\nbuckets = ['1ms', '1s']";
        let settings = resolve(file, &["--cgroup-exclude", "/y", "--listen", ":9"]).unwrap();
        assert_eq!(settings.metrics.max_series, 900);
        assert_eq!(settings.metrics.buckets.0, [1_000_000, 1_000_000_000]);
        assert!(settings.metrics.cgroup_buckets.0.is_empty());
        assert_eq!(settings.metrics.cgroup_include, ["/a,b", "/c"]);
        assert_eq!(settings.metrics.cgroup_exclude, ["/y"]);
        assert_eq!(settings.listen.to_string(), "0.0.0.0:9");
        assert_eq!(settings.log_level, log::LevelFilter::Info);
    }

    #[test]
    fn a_pods_address_of_either_family_takes_a_port_without_brackets() {
        let listen = |address| resolve("", &["--listen", address]).unwrap().listen.to_string();
        assert_eq!([listen("10.1.2.3:9"), listen("fd00::1:9")], ["10.1.2.3:9", "[fd00::1]:9"]);
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        assert_eq!(
            resolve("\u{feff}# note\r\nmax-series = 900\r\n", &[]).unwrap().metrics.max_series,
            900
        );
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (file, expected) in [
            ("\nmax-seires = 900", "line 2: max-seires: no such setting; did you mean max-series?"),
            ("max-series = 3", "line 1: max-series: \"3\" is not valid: 3 is not in 400..="),
            ("buckets = ['2ms', '1ms']", "longer than the one before"),
            ("cgroup-level = 'pod'", "expected one of workload, container, leaf"),
            ("max-series = 900\nmax_series = 800", "set twice"),
            ("\n\nlisten = localhost:1", "line 3: not valid TOML"),
            ("[agent]\nlisten = ':1'", "line 1: agent: no such setting"),
        ] {
            let message = format!("{:#}", resolve(file, &[]).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }
}
