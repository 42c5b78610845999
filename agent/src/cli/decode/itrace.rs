//! `--itrace`, with the letters and meanings that perf gives it.

use std::str::FromStr;

/// How often an instruction is sampled. 0 means every time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Period {
    Instructions(u64),
    Ticks(u64),
    Nanoseconds(u64),
}

const DEFAULT_PERIOD: Period = Period::Nanoseconds(100_000);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Itrace {
    pub instructions: Option<Period>,
    pub branches: bool,
    /// Either of these two narrows `branches`.
    pub calls: bool,
    pub returns: bool,
    pub ptwrites: bool,
    /// How many times `q` was given.
    pub quick: u8,
    pub errors: bool,
    pub hides_overflows: bool,
    pub hides_losses: bool,
    pub log: Option<LogOptions>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogOptions {
    pub all_events: bool,
    pub no_events: bool,
    pub only_errors: bool,
    pub to_output: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ItraceError {
    #[error("`{0}` is not supported; the letters are i, b, c, r, w, q, e and d")]
    Letter(char),
    #[error("`{flag}` is not a flag of `{letter}`, which takes {known}")]
    Flag { letter: char, flag: String, known: &'static str },
    #[error("a period is a number and then i, t, ns, us or ms, as in i100us")]
    Period,
}

const SEPARATORS: [char; 2] = [' ', ','];

impl FromStr for Itrace {
    type Err = ItraceError;

    fn from_str(mut text: &str) -> Result<Self, ItraceError> {
        let mut itrace = Self::default();
        while let Some(letter) = text.chars().next() {
            text = &text[letter.len_utf8()..];
            match letter {
                'i' => itrace.instructions = Some(period(&mut text)?),
                'b' => itrace.branches = true,
                'c' => (itrace.branches, itrace.calls) = (true, true),
                'r' => (itrace.branches, itrace.returns) = (true, true),
                'w' => itrace.ptwrites = true,
                'q' => itrace.quick = itrace.quick.saturating_add(1),
                'e' => {
                    itrace.errors = true;
                    let (overflows, losses) =
                        (&mut itrace.hides_overflows, &mut itrace.hides_losses);
                    flags(letter, &mut text, "-o and -l", &mut [overflows, losses])?;
                }
                'd' => {
                    let LogOptions { all_events, no_events, only_errors, to_output } =
                        itrace.log.get_or_insert_default();
                    let settings = &mut [all_events, no_events, only_errors, to_output];
                    flags(letter, &mut text, "+a, -a, +e and +o", settings)?;
                }
                _ if SEPARATORS.contains(&letter) => {}
                _ => return Err(ItraceError::Letter(letter)),
            }
        }
        Ok(itrace)
    }
}

/// Sets one of `settings` for each flag at the start of `text`. `known` names them in order.
fn flags(
    letter: char,
    text: &mut &str,
    known: &'static str,
    settings: &mut [&mut bool],
) -> Result<(), ItraceError> {
    while text.trim_start().starts_with(['+', '-']) {
        let flag: String = text.trim_start().chars().take(2).collect();
        *text = &text.trim_start()[flag.len()..];
        let mut names = known.split(SEPARATORS).filter(|word| word.starts_with(['+', '-']));
        let index = names.position(|name| name == flag);
        *settings[index.ok_or(ItraceError::Flag { letter, flag, known })?] = true;
    }
    Ok(())
}

fn period(text: &mut &str) -> Result<Period, ItraceError> {
    let number = text.trim_start_matches(SEPARATORS);
    let unit = number.trim_start_matches(|c: char| c.is_ascii_digit());
    if unit.len() == number.len() {
        return Ok(DEFAULT_PERIOD);
    }
    let count: u64 =
        number[..number.len() - unit.len()].parse().map_err(|_| ItraceError::Period)?;
    let unit = unit.trim_start_matches(SEPARATORS);
    let scaled = |factor| Period::Nanoseconds(count.saturating_mul(factor));
    let (period, len) = match unit.as_bytes() {
        [] => (scaled(1), 0),
        [b'i', ..] => (Period::Instructions(count), 1),
        [b't', ..] => (Period::Ticks(count), 1),
        [b'n', b's', ..] => (scaled(1), 2),
        [b'u', b's', ..] => (scaled(1_000), 2),
        [b'm', b's', ..] => (scaled(1_000_000), 2),
        _ => return Err(ItraceError::Period),
    };
    *text = &unit[len..];
    Ok(period)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Itrace {
        text.parse().unwrap()
    }

    #[test]
    fn periods_have_perf_s_units_and_default() {
        for (text, period) in [
            ("i", DEFAULT_PERIOD),
            ("ib", DEFAULT_PERIOD),
            ("i0", Period::Nanoseconds(0)),
            ("i1000ie", Period::Instructions(1000)),
            ("i 7 t", Period::Ticks(7)),
            ("i2usb", Period::Nanoseconds(2_000)),
            ("qi3ms", Period::Nanoseconds(3_000_000)),
        ] {
            assert_eq!(parse(text).instructions, Some(period), "{text}");
        }
        assert!(parse("i2usb").branches && parse("i1000ie").errors);
        assert_eq!("i10b".parse::<Itrace>(), Err(ItraceError::Period));
    }

    #[test]
    fn flags_belong_to_the_letter_before_them() {
        let itrace = parse("e-ld-a+oc");
        assert!(itrace.errors && itrace.hides_losses && !itrace.hides_overflows && itrace.calls);
        assert_eq!(
            itrace.log,
            Some(LogOptions { no_events: true, to_output: true, ..Default::default() })
        );
    }

    #[test]
    fn anything_else_is_refused_by_name() {
        for (text, name) in [("bx", "`x`"), ("e+o", "`+o`"), ("d-", "`-`"), ("é", "`é`")] {
            assert!(text.parse::<Itrace>().unwrap_err().to_string().starts_with(name), "{text}");
        }
    }
}
