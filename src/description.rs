//! The text that goes with an export's descriptors:
//! `cuvmm-export 1 device=UUID offset=BYTES len=BYTES chunks=BYTES,BYTES`.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};
use crate::units::MAX_BYTES;

const MARK: &str = "cuvmm-export";
const VERSION: &str = "1";
/// Room for over 100,000 chunks.
const LONGEST_TEXT: usize = 1 << 20;

/// A block that starts in the first chunk and ends in the last.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Description {
    /// The UUID of the device that the memory is on.
    pub device: u128,
    pub offset: usize,
    pub len: usize,
    /// The size of each, in the order of the descriptors.
    pub chunks: Vec<usize>,
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, offset, len, chunks } = self;
        let chunks = Vec::from_iter(chunks.iter().map(usize::to_string)).join(",");
        write!(f, "{MARK} {VERSION} device={device:032x} offset={offset} len={len} chunks={chunks}")
    }
}

impl FromStr for Description {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text).map_err(|problem| Error::InvalidExport(format!("its description {problem}")))
    }
}

fn parse(text: &str) -> Result<Description, String> {
    if text.len() > LONGEST_TEXT {
        return Err("is longer than 1 MiB".into());
    }
    // Editors and C programs leave these around a text.
    let mut words = text.trim_matches(['\u{feff}', '\0']).split_whitespace();
    if words.next() != Some(MARK) {
        return Err(format!("doesn't start with `{MARK}`"));
    }
    match words.next().unwrap_or_default() {
        VERSION => {}
        other => {
            return Err(format!(
                "has the version {:?}, and only {VERSION} is known",
                other.get(..20).unwrap_or(other)
            ));
        }
    }
    let mut field = |key: &str| {
        let value = words.next().and_then(|word| word.strip_prefix(key)?.strip_prefix('='));
        value.ok_or_else(|| format!("lacks `{key}=` where it should be"))
    };
    let device = u128::from_str_radix(field("device")?, 16).map_err(|_| "has a bad device")?;
    let (offset, len) = (bytes(field("offset")?)?, bytes(field("len")?)?);
    let chunks = field("chunks")?.split(',').map(bytes).collect::<Result<Vec<_>, _>>()?;
    if words.next().is_some() {
        return Err("goes on after its end".into());
    }

    let total = chunks.iter().fold(0, |sum: usize, &len| sum.saturating_add(len));
    let (first, last) = (chunks[0], chunks[chunks.len() - 1]);
    let is_covered =
        || offset < first && len > 0 && (total - last + 1..=total).contains(&(offset + len));
    if total > MAX_BYTES || chunks.contains(&0) || !is_covered() {
        return Err("has a block that doesn't match its chunks".into());
    }
    Ok(Description { device, offset, len, chunks })
}

fn bytes(word: &str) -> Result<usize, String> {
    let number = word.parse().ok().filter(|&bytes| bytes <= MAX_BYTES);
    number.ok_or_else(|| "has a size that is not a number of bytes".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST_VERSION: &str = "cuvmm-export 1 device=000000000000000000000000000000ab offset=512 len=3000 chunks=2048,4096";

    fn refusal(text: &str) -> String {
        text.parse::<Description>().unwrap_err().to_string()
    }

    #[test]
    fn the_first_version_is_read_and_written() {
        let read = Description { device: 0xab, offset: 512, len: 3000, chunks: vec![2048, 4096] };
        assert_eq!(read.to_string(), FIRST_VERSION);
        for (before, after) in [("", ""), ("\u{feff}", "\r\n"), (" ", "\0\0"), ("", "\n\0")] {
            assert_eq!(
                format!("{before}{FIRST_VERSION}{after}").parse().ok().as_ref(),
                Some(&read)
            );
        }
    }

    #[test]
    fn each_fault_in_a_text_is_named() {
        let huge = format!("2048{}", format!(",{MAX_BYTES}").repeat(17));
        let faults = [
            ("cuvmm-", "", "doesn't start"),
            (" 1 ", " 2 ", "version \"2\""),
            ("ab", "xy", "bad device"),
            ("offset", "start", "lacks `offset=`"),
            ("=512", "=-1", "not a number"),
            ("3000", "18446744073709551615", "not a number"),
            ("4096", "", "not a number"),
            ("4096", "4096 more", "goes on"),
            ("=512", "=2048", "doesn't match"),
            ("3000", "0", "doesn't match"),
            ("3000", "1536", "doesn't match"),
            ("3000", "5633", "doesn't match"),
            ("2048,", "2048,0,", "doesn't match"),
            ("2048,4096", &format!("{huge},0"), "doesn't match"),
            ("2048,4096", &huge, "doesn't match"),
            ("4096", &"1,".repeat(1 << 20), "longer than"),
        ];
        for (right, wrong, named) in faults {
            let refusal = refusal(&FIRST_VERSION.replacen(right, wrong, 1));
            assert!(refusal.contains(named), "{refusal}");
        }
    }

    #[test]
    fn a_text_that_was_cut_short_is_refused() {
        (0..FIRST_VERSION.len()).for_each(|len| drop(refusal(&FIRST_VERSION[..len])));
    }
}
