//! Draws the grid: for each shape of call, Weir's lead over tonic against the size.

use std::path::Path;

use crate::grid::{PATHS, SHAPES};
use crate::plot::{self, Axis, Curve, Scale};
use crate::table::Tables;

/// Writes `grid-<shape>.svg` for each shape that has been measured.
pub(crate) fn draw(tables: &Tables<'_>, folder: &Path) -> anyhow::Result<()> {
    for shape in &SHAPES {
        let curve = |path| -> Curve {
            let point = |size| Some((size as f64, tables.grid_lead(&shape.title(size, path))?.0));
            shape.sizes().into_iter().filter_map(point).collect()
        };
        let curves = PATHS.map(|(path, _)| curve(path));
        if curves.iter().all(Vec::is_empty) {
            continue;
        }
        let axes = ["message, bytes", "lead over tonic"].map(|name| Axis(name, Scale::Logarithmic));
        let drawing = plot::draw(curves.iter(), axes)?;
        let mut svg = format!(
            "<svg width=\"560\" height=\"345\" xmlns=\"http://www.w3.org/2000/svg\" font-family=\"sans-serif\" \
             font-size=\"13\">\n<rect width=\"560\" height=\"345\" fill=\"white\"/>\n\
             <text x=\"74\" y=\"16\" font-weight=\"bold\">{}</text>\n\
             <g transform=\"translate(0 20)\">{drawing}</g>\n",
            shape.name
        );
        for (index, (path, _)) in PATHS.iter().enumerate() {
            let (x, colour) = (30 + 130 * index, plot::colour(index));
            svg += &format!(
                "<rect x=\"{x}\" y=\"328\" width=\"14\" height=\"4\" fill=\"{colour}\"/>\
                 <text x=\"{}\" y=\"334\">{path}</text>\n",
                x + 18
            );
        }
        std::fs::write(
            folder.join(format!("grid-{}.svg", shape.name.replace(' ', "-"))),
            svg + "</svg>\n",
        )?;
    }
    Ok(())
}
