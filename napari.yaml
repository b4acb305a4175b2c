name: napari-tomolens
display_name: TomoLens
categories: [Annotation, Image Processing, IO, Measurement, Segmentation, Visualization]
contributions:
  commands:
    - id: napari-tomolens.get_reader
      title: Open a breast study
      python_name: tomolens.gui.plugin:get_reader
    - id: napari-tomolens.write_lesions
      title: Save the lesion table
      python_name: tomolens.gui.plugin:write_lesions
    - id: napari-tomolens.phantom
      title: Open the phantom
      python_name: tomolens.gui.plugin:load_phantom_sample
    - id: napari-tomolens.lesions
      title: Mark and classify lesions
      python_name: tomolens.gui.panels.lesions:LesionsPanel
    - id: napari-tomolens.quality
      title: Score image quality
      python_name: tomolens.gui.panels.quality:QualityPanel
    - id: napari-tomolens.cases
      title: Go through a worklist
      python_name: tomolens.gui.panels.cases:CasesPanel
    - id: napari-tomolens.train
      title: Train and evaluate a model
      python_name: tomolens.gui.panels.training.panel:TrainingPanel
  readers:
    - command: napari-tomolens.get_reader
      # napari shows its reader dialog whenever two plugins match a name, so "*" would affect every file.
      filename_patterns:
        - "*.dcm"
        - "*.dicom"
        - "*.dic"
        - "*.ima"
        - "*.nii"
        - "*.nii.gz"
        - "*.nrrd"
        # DICOM files named by a UID or with a numeric extension.
        - "*.[0-9]"
        - "*.[0-9][0-9]"
        - "*.[0-9][0-9][0-9]"
        - "*[0-9][0-9][0-9][0-9]"
        # DICOM files without an extension. fnmatch cannot repeat a character class: one pattern per length.
        - "[!.]"
        - "[!.][!.]"
        - "[!.][!.][!.]"
        - "[!.][!.][!.][!.]"
        - "[!.][!.][!.][!.][!.]"
        - "[!.][!.][!.][!.][!.][!.]"
        - "[!.][!.][!.][!.][!.][!.][!.]"
        - "[!.][!.][!.][!.][!.][!.][!.][!.]"
        - "[!.][!.][!.][!.][!.][!.][!.][!.][!.]"
        - "[!.][!.][!.][!.][!.][!.][!.][!.][!.][!.]"
        - "[!.][!.][!.][!.][!.][!.][!.][!.][!.][!.][!.]"
        - "*[!.][!.][!.][!.][!.][!.][!.][!.][!.][!.][!.][!.]"
      accepts_directories: true
  writers:
    - command: napari-tomolens.write_lesions
      display_name: lesion table
      layer_types: [shapes]
      filename_extensions: [.csv]
  widgets:
    - command: napari-tomolens.lesions
      display_name: Lesions
    - command: napari-tomolens.quality
      display_name: Quality
    - command: napari-tomolens.cases
      display_name: Cases
    - command: napari-tomolens.train
      display_name: Train
  sample_data:
    - key: phantom
      display_name: Tomosynthesis phantom (synthetic)
      command: napari-tomolens.phantom
