//! A reader for RMM's logs: `Thread,Time,Action,Pointer,Size,Stream`.

use csv::{ByteRecord, ReaderBuilder, Trim};

use super::Problem;
use super::records::{Block, Event, Records};
use crate::cli::Progress;

/// The columns that a replay needs.
const COLUMNS: [&str; 4] = ["Action", "Pointer", "Size", "Stream"];
const SEPARATORS: &[u8] = b",;\t|";
/// The header is sought in this many bytes, below any title.
const HEAD_BYTES: usize = 4096;
/// A real line has under 100.
const MAX_LINE_BYTES: usize = 1 << 16;
/// Progress is shown between batches of this many lines.
const BATCH: u64 = 1 << 14;

pub(super) struct Header {
    /// Where its line starts, and how many lines lie above.
    offset: usize,
    lines_above: usize,
    separator: u8,
    width: usize,
    /// Of each of [`COLUMNS`].
    places: [Option<usize>; 4],
}

impl Header {
    /// The first line that names at least two of the columns.
    pub fn find(text: &[u8]) -> Option<Self> {
        let (head, mut offset) = (&text[..text.len().min(HEAD_BYTES)], 0);
        for line in head.split_inclusive(|byte| b"\r\n".contains(byte)) {
            for &separator in SEPARATORS {
                let names = || line.split(|&byte| byte == separator).map(bare);
                let places = COLUMNS
                    .map(|it| names().position(|name| name.eq_ignore_ascii_case(it.as_bytes())));
                if places.iter().flatten().count() >= 2 {
                    let lines_above = count_lines(&head[..offset]);
                    return Some(Self {
                        offset,
                        lines_above,
                        separator,
                        width: names().count(),
                        places,
                    });
                }
            }
            offset += line.len();
        }
        None
    }
}

/// Gives the events, and a warning if the log was cut short.
pub(super) fn parse(
    text: &[u8],
    header: &Header,
    progress: &mut Progress,
) -> Result<(Records, Option<String>), Problem> {
    let mut places = [0; 4];
    for ((place, found), name) in places.iter_mut().zip(header.places).zip(COLUMNS) {
        *place =
            found.ok_or_else(|| format!("looks like an RMM log, but has no column `{name}`"))?;
    }
    // A crash may leave zeros where the end of a file was to be.
    let text =
        &text[header.offset..text.iter().rposition(|&byte| byte != 0).map_or(0, |at| at + 1)];
    if text.split(|byte| b"\r\n".contains(byte)).any(|line| line.len() > MAX_LINE_BYTES) {
        return Err(format!("has a line that is over the limit of {MAX_LINE_BYTES} bytes"));
    }
    let mut builder = ReaderBuilder::new();
    let mut reader = builder
        .delimiter(header.separator)
        .comment(Some(b'#'))
        .flexible(true)
        .trim(Trim::All)
        .from_reader(text);
    let (mut row, mut events, mut warning, mut rows) = (ByteRecord::new(), Vec::new(), None, 0u64);
    while reader.read_byte_record(&mut row).map_err(|error| format!("can't be read: {error}"))? {
        rows += 1;
        if rows.is_multiple_of(BATCH) {
            progress.update(|| format!("parsed {rows} lines of the log"));
        }
        let why = match check_shape(&row, header.width).and_then(|()| event(&row, places)) {
            Ok(event) => {
                events.extend(event);
                continue;
            }
            Err(why) => why,
        };
        let (done, rest) = text.split_at(reader.position().byte() as usize);
        let line = header.lines_above + count_lines(done.trim_ascii_end()) + 1;
        if !rest.is_empty() || ends_a_line(done) || spans_lines(&row) {
            return Err(format!("line {line} {why}"));
        }
        warning = Some(format!("the log is cut short in line {line}, which is left out"));
    }
    if warning.is_none() && !ends_a_line(text) {
        warning = Some("the log's last line has no end, so its last value may be cut short".into());
    }
    if events.is_empty() {
        return Err("is an RMM log with no allocation in it".into());
    }
    Ok((Records { device: None, events, final_blocks: Vec::new(), final_reserved: None }, warning))
}

fn ends_a_line(text: &[u8]) -> bool {
    text.ends_with(b"\n") || text.ends_with(b"\r")
}

fn spans_lines(row: &ByteRecord) -> bool {
    row.as_slice().iter().any(|byte| b"\r\n".contains(byte))
}

/// Either fault would hide values or whole lines.
fn check_shape(row: &ByteRecord, width: usize) -> Result<(), Problem> {
    if spans_lines(row) {
        return Err("ends a value whose quote opens on an earlier line".into());
    }
    if row.iter().skip(width).any(|field| !field.is_empty()) {
        return Err(format!("has more than the header's {width} values"));
    }
    Ok(())
}

/// Of any system's line ends.
fn count_lines(text: &[u8]) -> usize {
    let ends = text.iter().filter(|byte| b"\r\n".contains(byte)).count();
    ends - text.windows(2).filter(|pair| pair == b"\r\n").count()
}

fn bare(field: &[u8]) -> &[u8] {
    let field = field.trim_ascii();
    let field = field.strip_prefix(b"\xef\xbb\xbf").unwrap_or(field);
    field
        .strip_prefix(b"\"")
        .and_then(|rest| rest.strip_suffix(b"\""))
        .unwrap_or(field)
        .trim_ascii()
}

/// `None` for a line that changes nothing. An error reads on from the line's number.
fn event(row: &ByteRecord, places: [usize; 4]) -> Result<Option<Event>, Problem> {
    if row.iter().all(<[u8]>::is_empty) || row[0].starts_with(b"#") {
        return Ok(None);
    }
    let field = |column: usize| {
        let field = row.get(places[column]).map(bare).filter(|field| !field.is_empty());
        field.map(String::from_utf8_lossy).ok_or_else(|| format!("has no {}", COLUMNS[column]))
    };
    let refuse = |column: usize, text: &str, why: &str| {
        let shown: String = text.chars().take(40).collect();
        format!("has the {} `{}`, {why}", COLUMNS[column], shown.escape_debug())
    };
    let number = |column: usize, read: fn(&str) -> Result<u64, &'static str>| {
        let text = field(column)?;
        read(text.trim()).map_err(|why| refuse(column, &text, why))
    };
    let action = field(0)?.to_lowercase();
    let kind = match &action.split_whitespace().collect::<Vec<_>>()[..] {
        ["allocate"] => Event::Allocated,
        ["free"] => Event::Freed,
        // Logs that were joined have the header more than once.
        ["allocate", "failure"] | ["action"] => return Ok(None),
        _ => return Err(refuse(0, &action, "not allocate, free or allocate failure")),
    };
    let block = Block {
        address: number(1, hex)?,
        bytes: number(2, bytes)? as usize,
        stream: number(3, hex)?,
        frames: Default::default(),
    };
    // A request for no bytes gets the null pointer.
    Ok((block.address != 0).then(|| kind(block)))
}

fn hex(text: &str) -> Result<u64, &'static str> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    let digits = if text == "(nil)" { "0" } else { digits };
    u64::from_str_radix(digits, 16).map_err(|_| "which is not a number in hex")
}

/// A size is whole, so a spreadsheet's marks in it are clear, except in `512.000`.
fn bytes(text: &str) -> Result<u64, &'static str> {
    if text.contains("E+") || text.contains("e+") {
        return Err("which a spreadsheet has rounded: use RMM's own file");
    }
    let is_mark = |c: char| ".,'’_".contains(c) || c.is_whitespace();
    let (mut groups, marks): (Vec<_>, Vec<_>) =
        (text.split(is_mark).collect(), text.matches(is_mark).collect());
    let ends_in_another_mark = marks.first() != marks.last();
    match groups[..] {
        [_, "000"] if text.contains(['.', ',']) => {
            return Err("which may or may not be in thousands: write plain digits");
        }
        [_, .., "0" | "00"] => groups.truncate(groups.len() - 1),
        [.., "000"] if ends_in_another_mark => groups.truncate(groups.len() - 1),
        _ if ends_in_another_mark => return Err("which is not a whole number of bytes"),
        _ => {}
    }
    let is_grouped = groups[1..].iter().all(|group| group.len() == 3) && groups[0].len() <= 3;
    let is_sound = groups.len() == 1 || is_grouped && !groups[0].starts_with('0');
    groups.concat().parse().ok().filter(|_| is_sound).ok_or("which is not a whole number of bytes")
}
