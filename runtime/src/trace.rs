//! Lines from `bpf_trace_printk`. A worker only copies them; whoever reads them formats them.

use core::fmt::{self, Write};

use crate::Shared;

/// How many unread lines are kept for the operator, and again for the guest.
const KEPT: usize = 16;

/// Whose program printed a line. Only a guest's own lines may be shown to it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Author {
    pub is_guest: bool,
}

/// A format string and its values.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Line {
    format: [u8; 128],
    values: [u64; 12],
    pub author: Author,
}

/// The lines that were not read yet. Later ones are only counted, which limits their rate.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Trace {
    kept: usize,
    /// By the operator, and by the guest. Neither can crowd out the other.
    printed: [usize; 2],
    lines: [Line; 2 * KEPT],
}

impl Default for Trace {
    fn default() -> Self {
        let line = Line {
            format: [0; _],
            values: [0; _],
            author: Author::default(),
        };
        Self {
            kept: 0,
            printed: [0; _],
            lines: [line; _],
        }
    }
}

impl Trace {
    #[inline(always)]
    pub(crate) fn record(
        &mut self,
        author: Author,
        format: Shared<'_>,
        value: impl Fn(usize) -> u64,
    ) {
        let printed = &mut self.printed[usize::from(author.is_guest)];
        *printed = printed.saturating_add(1);
        if *printed <= KEPT
            && let Some(line) = self.lines.get_mut(self.kept)
        {
            line.format = [0; _];
            let (kept, _) = line.format.split_at_mut(format.len().min(128));
            format.read_bytes(0, kept);
            line.values = core::array::from_fn(value);
            line.author = author;
            self.kept += 1;
        }
    }

    #[inline]
    pub fn lines(&self) -> &[Line] {
        self.lines.get(..self.kept).unwrap_or_default()
    }

    /// How many of the guest's lines there was no room for.
    pub fn lost_by_guest(&self) -> usize {
        self.printed[1].saturating_sub(KEPT)
    }
}

/// One line of printable ASCII, whatever the program wrote. Widths are ignored, and `%s` and `%p`
/// show the pointer.
impl fmt::Display for Line {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self
            .format
            .split(|&byte| byte == 0)
            .next()
            .unwrap_or_default();
        let mut bytes = text.trim_ascii_end().iter().copied();
        let mut values = self.values.into_iter();
        while let Some(byte) = bytes.next() {
            if byte != b'%' {
                printable(out, byte)?;
                continue;
            }
            let mut long = false;
            let conversion = bytes.find(|byte| {
                long |= matches!(byte, b'l' | b'z');
                !b"0123456789+- #.lhz".contains(byte)
            });
            let Some(conversion) = conversion.filter(|&byte| byte != b'%') else {
                out.write_char('%')?;
                continue;
            };
            let value = values.next().unwrap_or_default();
            let (signed, unsigned) = match long {
                true => (value as i64, value),
                false => (i64::from(value as i32), u64::from(value as u32)),
            };
            match conversion {
                b'd' | b'i' => write!(out, "{signed}"),
                b'u' => write!(out, "{unsigned}"),
                b'x' => write!(out, "{unsigned:x}"),
                b'X' => write!(out, "{unsigned:X}"),
                b'c' => printable(out, value as u8),
                _ => write!(out, "{value:#x}"),
            }?;
        }
        Ok(())
    }
}

fn printable(out: &mut impl Write, byte: u8) -> fmt::Result {
    match byte {
        b' '..=b'~' => out.write_char(byte.into()),
        _ => write!(out, "{}", byte.escape_ascii()),
    }
}
