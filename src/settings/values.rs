//! Sizes, fractions and switches as people type them.

use crate::units::MIB;

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// Units are as in GNU coreutils: `G` and `GiB` are 1024³, and `GB` is 1000³. A plain number
/// under 1 MiB has most likely lost its unit.
pub(crate) fn size(text: &str) -> Result<usize, String> {
    let text = text.trim().replace('_', "").to_ascii_lowercase();
    if text.ends_with('%') {
        return Err(
            "expected a size; a share of the device is `per_process_memory_fraction`".into()
        );
    }
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let (number, unit) = (number.trim_end(), &text[number.len()..]);
    let power = unit.chars().next().and_then(|prefix| "kmgt".find(prefix));
    let scale: usize = match (power, unit) {
        (None, "" | "b" | "bytes") => 1,
        (Some(power), _) if matches!(&unit[1..], "" | "i" | "ib") => 1024 << (10 * power),
        (Some(power), _) if &unit[1..] == "b" => 1000usize.pow(power as u32 + 1),
        _ if number.is_empty() => return Err("expected a size such as 8000000000 or 1.5GiB".into()),
        _ => return Err(format!("`{unit}` is not a unit; use B, KiB, MiB, GiB or TiB")),
    };
    let bytes = match (number.parse::<usize>(), number.parse::<f64>()) {
        (Ok(whole), _) => whole.checked_mul(scale),
        (_, Ok(negative)) if negative < 0.0 => return Err("a size can't be negative".into()),
        (_, Ok(real)) => {
            Some(real * scale as f64).filter(|&it| it < usize::MAX as f64).map(|it| it as _)
        }
        _ => return Err("expected a size such as 8000000000 or 1.5GiB, with no commas".into()),
    };
    let bytes = bytes.ok_or("the size doesn't fit in 64 bits")?;
    if unit.is_empty() && bytes < MIB && number.parse() != Ok(0.0) {
        return Err(format!(
            "a plain number is bytes: give it a unit, as in {number}MiB or {number}GiB"
        ));
    }
    Ok(bytes)
}

/// A text that [`size`] reads as just this many bytes.
pub(super) fn exact_size(bytes: usize) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() / 10).min(4) };
    format!("{}{}", bytes >> (10 * power), UNITS[power as usize])
}

/// A plain number is in MiB already.
pub(super) fn mebibytes(text: &str) -> Result<usize, String> {
    if !text.ends_with(char::is_alphabetic) {
        return count(text);
    }
    Ok(size(text)?.div_ceil(MIB))
}

pub(super) fn count(text: &str) -> Result<usize, String> {
    let text = text.replace('_', "");
    let real = text.parse::<f64>().ok().filter(|it| it.fract() == 0.0 && (0.0..1e15).contains(it));
    let whole = text.parse().ok().or(real.map(|real| real as usize));
    whole.ok_or_else(|| "expected a whole number from 0 up".into())
}

pub(super) fn fraction(text: &str) -> Result<f64, String> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let number =
        number.trim().parse::<f64>().map_err(|_| "expected a fraction such as 0.8 or 80%")?;
    Ok(number / whole)
}

pub(super) fn switch(text: &str) -> Result<bool, String> {
    match text {
        "true" | "on" | "yes" | "1" => Ok(true),
        "false" | "off" | "no" | "0" => Ok(false),
        _ => Err("expected true or false".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_are_taken_as_people_type_them() {
        for (text, bytes) in [
            ("0", 0),
            ("1048576", 1 << 20),
            ("15399210672", 15_399_210_672),
            ("15399210672.4", 15_399_210_672),
            ("1_000 bytes", 1000),
            ("8e9", 8_000_000_000),
            ("512MiB", 512 << 20),
            (" 8 g ", 8 << 30),
            ("1.5Gi", 3 << 29),
            ("2GB", 2_000_000_000),
            ("18446744073709551615", usize::MAX),
        ] {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn a_bad_size_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "expected a size"),
            ("nan", "expected a size"),
            ("1,5G", "commas"),
            ("-1", "negative"),
            ("20480", "as in 20480MiB or 20480GiB"),
            ("0.8", "give it a unit"),
            ("1048575", "give it a unit"),
            ("80%", "`per_process_memory_fraction`"),
            ("8 gigs", "`gigs` is not a unit"),
            ("8é", "expected a size"),
            ("99999999T", "64 bits"),
            ("1e30", "64 bits"),
        ] {
            let message = size(text).unwrap_err();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }
}
