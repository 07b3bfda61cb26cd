//! A replay as a picture.

use plotters::prelude::*;

/// Each line has at most this many points: about one for each pixel.
const POINTS: usize = 800;

const REQUESTED: RGBColor = RGBColor(150, 150, 150);
const CUVMM: RGBColor = RGBColor(0, 114, 178);
const RECORDED: RGBColor = RGBColor(213, 94, 0);

/// Bytes over the operations of a replay. Of operations that share a point, it keeps the most.
pub(super) struct Curve {
    stride: usize,
    peaks: Vec<usize>,
}

impl Curve {
    pub fn new(operations: usize) -> Self {
        Self { stride: (operations + 1).div_ceil(POINTS), peaks: Vec::new() }
    }

    /// `steps` are the changes in order: after how many operations each comes, and the new value.
    pub fn of_steps(operations: usize, steps: &[(usize, usize)]) -> Self {
        let (mut curve, mut steps, mut last) = (Self::new(operations), steps.iter().peekable(), 0);
        for operation in 0..=operations {
            curve.note(operation, last);
            while let Some(&(_, bytes)) = steps.next_if(|&&(after, _)| after == operation) {
                curve.note(operation, bytes);
                last = bytes;
            }
        }
        curve
    }

    pub fn note(&mut self, operation: usize, bytes: usize) {
        let point = operation / self.stride;
        self.peaks.resize(self.peaks.len().max(point + 1), 0);
        self.peaks[point] = self.peaks[point].max(bytes);
    }
}

pub(super) struct Plot<'a> {
    pub title: &'a str,
    pub operations: usize,
    pub requested: &'a Curve,
    pub physical: &'a Curve,
    pub recorded: Option<&'a Curve>,
}

impl Plot<'_> {
    pub fn svg(&self) -> Result<String, Box<dyn std::error::Error>> {
        let lines = [
            (self.recorded, "held by the recorded allocator", RECORDED.stroke_width(2)),
            (Some(self.requested), "requested by the program", REQUESTED.stroke_width(1)),
            (Some(self.physical), "held by cuvmm", CUVMM.stroke_width(2)),
        ];
        let peak = lines.iter().filter_map(|(curve, ..)| (*curve)?.peaks.iter().max()).max();
        let peak = peak.copied().unwrap_or(0).max(1);
        let power = peak.ilog(1024).min(4);
        let (unit, scale) =
            (["bytes", "KiB", "MiB", "GiB", "TiB"][power as usize], 1024f64.powi(power as i32));
        // The crate escapes markup. These characters XML can't hold in any form.
        let title = self
            .title
            .replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), " ");

        let mut svg = String::new();
        let canvas = SVGBackend::with_string(&mut svg, (900, 440)).into_drawing_area();
        canvas.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&canvas)
            .caption(title, ("sans-serif", 22))
            .margin(12)
            .margin_right(30)
            .x_label_area_size(44)
            .y_label_area_size(60)
            // The room above the lines is for the legend.
            .build_cartesian_2d(0..self.operations.max(1), 0.0..1.3 * peak as f64 / scale)?;
        chart
            .configure_mesh()
            .max_light_lines(1)
            .light_line_style(TRANSPARENT)
            .bold_line_style(BLACK.mix(0.08))
            .label_style(("sans-serif", 16))
            .x_desc("allocations and frees so far")
            .y_desc(unit)
            .draw()?;
        for (curve, name, style) in lines {
            let Some(Curve { stride, peaks }) = curve else { continue };
            let points =
                peaks.iter().enumerate().map(|(at, &bytes)| (at * stride, bytes as f64 / scale));
            let sample = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
            chart.draw_series(LineSeries::new(points, style))?.label(name).legend(sample);
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 16))
            .draw()?;
        canvas.present()?;
        drop((chart, canvas));
        Ok(svg)
    }
}
